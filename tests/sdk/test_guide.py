"""The SDK guide's examples run against a real hub, and print what the guide shows."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

from hyperfed.v1.gateway_pb2 import AnswerRequest

GUIDE = Path(__file__).parents[2] / "docs" / "tutorials" / "python.md"
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


def answer_with_a_line(agent, question):
    pod = f"{question.logs.id.child}-worker-0"
    lines = {"pod": pod, "source": pod, "text": b"2030-01-01T00:00:00Z step 100 loss 2.31\n"}
    parts = [AnswerRequest(answer={"logs": part}) for part in ({"fitting": 1}, {"lines": lines})]
    agent.answer([AnswerRequest(question_id=question.id), *parts, AnswerRequest(end={})])


def test_the_examples_print_what_the_guide_shows(hub, member, monkeypatch, capsys):
    monkeypatch.setenv("HYPERFED_CONFIG", str(hub.config_path))
    text, names, west, done = GUIDE.read_text(), {}, member("west"), Event()
    west.connect(questions=("logs",)).ready()
    examples = list(EXAMPLE.finditer(text))
    assert len(examples) == text.count("```python") > 0

    def play_the_cluster():
        while not done.wait(0.05):
            west.finish()
            while not west.questions.empty():
                answer_with_a_line(west, west.questions.get())

    with ThreadPoolExecutor() as pool:
        playing = pool.submit(play_the_cluster)
        try:
            for example in examples:
                # So that a traceback names the guide's own line.
                above = "\n" * text.count("\n", 0, example.start(1))
                exec(compile(above + example[1], GUIDE, "exec"), names)
                assert capsys.readouterr().out == (example[2] or "")
        finally:
            done.set()
        playing.result()
