// One workload or flow.

import { h } from "./dom.js";
import { graph } from "./graph.js";
import { logs, readable, stopLogs } from "./logs.js";
import { clusterLink, listLink, workloadLink } from "./route.js";
import { timeline } from "./timeline.js";
import { tree } from "./tree.js";
import {
  age,
  badge,
  empty,
  factList,
  number,
  section,
  some,
  table,
  toggle,
  tone,
} from "./widgets.js";

const TABS = { "": "Overview", logs: "Logs", manifest: "Manifest" };

export function workload([namespace, kind, name], query) {
  const tab = Object.hasOwn(TABS, query.tab) ? query.tab : "";
  const parts = { tree: !tab, pods: !tab && Boolean(query.pods), manifest: tab === "manifest" };
  return {
    title: name,
    method: "ShowWorkload",
    request: { namespace, kind, name, ...parts },
    draw: (view) => draw(view, tab, query),
    leave: stopLogs,
  };
}

function draw(view, tab, query) {
  const tabs = Object.entries(TABS).map(([to, text]) =>
    h("a", { href: workloadLink(view, { tab: to }), "aria-current": to === tab && "page" }, text),
  );
  const body = { logs, manifest }[tab] ?? overview;
  return [
    h(
      "nav.crumbs",
      h("a", { href: listLink() }, "Workloads"),
      " / ",
      h("a", { href: listLink({ namespace: view.namespace }) }, view.namespace),
    ),
    h("div.title", h("h1", view.name), badge(view.phase)),
    facts(view),
    h("nav.tabs", { "aria-label": "Views" }, tabs),
    h("div", { id: `tab-${tab}` }, body(view, query)),
  ];
}

const toCluster = (name) => name && h("a", { href: clusterLink(name) }, name);

function facts(view) {
  const { queue, flow, gpus, status } = view;
  const clusters = view.clusters.map((name, i) => [i > 0 && ", ", toCluster(name)]);
  const labels = Object.entries(view.labels).map(([key, value]) =>
    h("a.label", { href: listLink({ search: `${key}=${value}` }) }, `${key}=${value}`),
  );
  return factList({
    Kind: view.kindName,
    Flow: flow && h("a", { href: workloadLink({ ...view, kind: "jobflow", name: flow }) }, flow),
    Queue: queue && h("a", { href: listLink({ queue }) }, queue),
    "Pods up": view.pods,
    "Steps done": view.steps,
    GPUs: gpus && number(gpus),
    Clusters: clusters.length && clusters,
    Restarts: status.gang?.restarts,
    Created: age(view.created, " ago"),
    Labels: labels.length && labels,
  });
}

const manifest = (view) => h("pre.card.manifest", { tabindex: 0 }, view.manifest);

function overview(view, query) {
  const { status } = view;
  const events = [...(status.events ?? view.stepEvents)].reverse();
  return [
    h(
      "div.notices",
      outcome(view),
      status.waiting && waiting(status.waiting),
      view.failure && failure(view),
    ),
    status.steps && section("Flow", graph(view)),
    // It is always there, so that the sections below keep their elements when a child is placed.
    h("div", hardware(status.children ?? [], query)),
    section("Tree", view.tree && tree(view.tree, query), toggle("pods", "Show pods", query.pods)),
    section("Timeline", timeline(view, query)),
    section("Events", events.length ? table(EVENT_COLUMNS, events) : empty("No events yet")),
  ];
}

function hardware(children, query) {
  if (!children.some(({ gpuType, domains }) => gpuType || domains)) return null;
  const [shown, more] = some(children, "children", query);
  return section("Hardware", [table(HARDWARE_COLUMNS, shown), more]);
}

const orAny = (chosen, { cluster }) => chosen || (cluster && h("span.faint", "Any"));

const HARDWARE_COLUMNS = [
  ["Child", ({ name }) => h("span.name", name), "lead"],
  ["Cluster", ({ cluster }) => toCluster(cluster) || h("span.faint", "None yet"), "tight"],
  ["GPU type", (child) => orAny(child.gpuType, child)],
  ["Network domains", (child) => orAny(child.domains?.join(", "), child)],
];

function outcome({ status, phase }) {
  const { reason, message } = status.steps ? status : (status.conditions?.[0] ?? {});
  return message && h(`p.notice.${tone(phase)}`, h("strong", `${reason}: `), message);
}

function failure(view) {
  const { pod, cluster, attempt, exitCode, reason, at, lines } = view.failure;
  const all = h("a", { href: workloadLink(view, { tab: "logs", previous: 1 }) }, "All failures");
  return h(
    "section.notice.bad",
    { "aria-label": "First failure" },
    h("div.heading", h("h2", "First failure"), all),
    h(
      "p",
      `${pod} in ${cluster} exited with code ${exitCode}`,
      reason && ` (${reason})`,
      ` in attempt ${attempt}, `,
      age(at, " ago"),
    ),
    lines.length > 0 && h("pre", lines.map(readable).join("\n")),
  );
}

function waiting({ message, never, reasons = [], hints = [], position, queue }) {
  const verdict = (reason) =>
    h(
      "li",
      h("strong", reason.cluster),
      h("span.verdict", reason.never ? "never" : "not now"),
      h("span", reason.message),
    );
  return h(
    `section.notice.${never ? "bad" : "warn"}`,
    { "aria-label": "Why it waits" },
    h(
      "div.heading",
      h("h2", "Why it waits"),
      position && h("span", `#${number(position)} in queue ${queue}`),
    ),
    h("p", message),
    reasons.length > 0 && h("ul.reasons", reasons.map(verdict)),
    hints.map((hint) => h("p", h("strong", "Hint: "), hint)),
  );
}

const EVENT_COLUMNS = [
  ["Age", ({ time }) => age(time), "bare.tight"],
  ["Reason", ({ type, reason }) => h(`span.badge.${tone(type)}`, reason), "bare"],
  ["Message", ({ step, message }) => [step && h("strong", `${step}: `), message], "wide.rest"],
];
