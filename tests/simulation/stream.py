"""Simulates a stream between an agent and a hub. It keeps order, and may break at any message."""

_AGENT_PATIENCE, _HUB_PATIENCE = 20, 30


class Stream:
    def __init__(self, time, agent, hub):
        self._time, self._agent, self._hub = time, agent, hub
        self.name = agent.name
        self.reported_fully = False
        self._carries = True
        self._free_at = {"up": 0.0, "down": 0.0}
        self._send("up", self._open)

    def _open(self):
        if self._hub.alive:
            self._hub.opened(self)
        else:
            self.cut()

    def _send(self, way, action, *args):
        time = self._time
        when = self._free_at[way] = max(self._free_at[way], time.now + 0.02)
        time.at(when, self._arrive, action, args)

    def _arrive(self, action, args):
        if self._carries:
            action(*args)

    def _send_update(self, way, receive, parts):
        time = self._time
        for part in parts * (2 if time.mishap("message repeated", 0.02, self.name) else 1):
            self._send(way, receive, self, part)
            if part.more and time.mishap("cut between parts", 0.05, self.name):
                self._send(way, self.cut)
        if time.mishap("cut after a message", 0.005, self.name):
            self._send(way, self.cut)

    def send_report(self, parts):
        self._send_update("up", self._hub.reported, parts)

    def send_orders(self, parts):
        self._send_update("down", self._agent.ordered, parts)

    def send_heartbeat(self, beat):
        self._send("up", self._hub.heartbeat, self, beat)

    def send_echo(self, echo):
        self._send("down", self._agent.echoed, self, echo)

    def delay(self, way, seconds):
        self._free_at[way] = max(self._free_at[way], self._time.now + seconds)

    def cut(self):
        self._end(0.5, 0.5)

    def black_hole(self):
        """Each end finds out only by the other's silence."""
        self._end(_AGENT_PATIENCE, _HUB_PATIENCE)

    def _end(self, agent_notices, hub_notices):
        self._carries = False
        self._time.after(max(agent_notices - 5, 0), agent_notices, self._agent.closed, self)
        self._time.after(max(hub_notices - 5, 0), hub_notices, self._hub.closed, self)
