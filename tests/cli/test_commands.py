import io
import re
import shlex
import shutil
import sys
from contextvars import copy_context
from pathlib import Path

import pytest
from support.processes import python
from support.tiny_gguf import save_gguf
from support.tiny_model import WHOLE_BLOCKS, save_tiny_model

import octavo
from octavo.bench import timing
from octavo.cli import bench
from octavo.cli.app import main
from octavo.cli.terminal import printable


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `octavo`, and gives its exit status or message, its standard output and its standard error."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["octavo", *map(str, args)])
        with pytest.raises(SystemExit) as ending:
            copy_context().run(main)
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def generate(command, tiny_model):
    return lambda *args: command("generate", "--model", tiny_model, "--max-tokens", 30, *args)


def test_the_commands_in_the_docs(command, tmp_path, monkeypatch):
    """Each gets a small model. `bench` is slow, and has a test of its own."""
    root, model = Path(__file__).parents[2], save_tiny_model(tmp_path / "model", **WHOLE_BLOCKS)
    text = "".join(page.read_text() for page in [root / "README.md", *sorted(root.glob("docs/*.md"))])
    lines = [shlex.split(line, comments=True) for line in re.findall(r"^octavo (?!bench)(.*)", text, re.MULTILINE)]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    for name in "report.txt", "contract.txt":
        Path(name).write_text("It was signed by both parties.")
    assert len(lines) > 8
    for line in lines:
        status, _, _ = command(*line, *([] if line == ["info"] else ["--model", model, "--max-tokens", 3]))
        assert status == 0, line


def test_a_gguf_file_quantised_as_it_loads(command, tmp_path):
    path, chat = save_gguf(save_tiny_model(tmp_path, **WHOLE_BLOCKS)), [{"role": "user", "content": "Hi"}]
    exact, quantised = (printable(octavo.LLM(path, kind).chat(chat, 30).text) + "\n" for kind in (None, "q4_0"))
    assert command("generate", "Hi", "--model", path, "--weights", "q4_0", "--max-tokens", 30)[1] == quantised != exact


def test_only_the_answer_goes_to_standard_output(generate, tiny_model):
    prompt = "[bold]Hello[/] " * 40
    status, answer, notes = generate(prompt)
    assert status == 0
    assert answer == printable(octavo.LLM(tiny_model).chat([{"role": "user", "content": prompt}], 30).text) + "\n"
    assert "Reading the prompt: 512 of" in notes
    assert re.search(r"Prompt: 618 tokens at .* Answer: \d+ tokens at .* tokens/s", notes)


def test_sampling_options(generate, tiny_model):
    settings = {"temperature": 0.9, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2, "seed": 4}
    options = [part for name, value in settings.items() for part in ("--" + name.replace("_", "-"), value)]
    expected = octavo.LLM(tiny_model).chat([{"role": "user", "content": "Hi"}], 30, stop=["a", "b"], **settings)
    assert generate("Hi", *options, "--stop", "a", "--stop", "b")[1] == printable(expected.text) + "\n"
    assert "top_p must be" in generate("Hi", "--top-p", 2)[0]


@pytest.fixture
def chat(command, tiny_model, monkeypatch):
    def run(typed, *args, terminal=False):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
        monkeypatch.setattr(sys.stdin, "isatty", lambda: terminal)
        return command("chat", "--model", tiny_model, "--max-tokens", 9, *args)

    return run


def test_a_chat_remembers_its_turns_until_it_is_cleared(chat, tiny_model):
    llm, system = octavo.LLM(tiny_model), {"role": "system", "content": "Be brief. " * 9}
    first = llm.chat(opening := [system, {"role": "user", "content": "Café"}], 9).text
    second = llm.chat([*opening, {"role": "assistant", "content": first}, {"role": "user", "content": "你好"}], 9).text
    typed = "Cafe\u0301\r\n\r\n你好\r\n/clear\r\nCafé".encode("utf-8-sig")
    status, answers, remarks = chat(typed, "--system", system["content"])
    assert (status, answers) == (0, printable(f"{first}\n{second}\n{first}\n"))
    opened, continued, repeated = map(int, re.findall(r"Prompt: (\d+)", remarks))
    assert continued < opened == repeated + 64


def test_a_chat_in_a_terminal_outlives_a_message_that_is_too_long(chat):
    status, answers, remarks = chat(b"x" * 2000 + b"\nHi\n", terminal=True)
    assert (status, answers) == chat(b"Hi\n")[:2]
    assert "context is 1,200" in remarks and "context is 1,200" in chat(b"x" * 2000)[0]
    assert all("not UTF-8" in chat("Hi".encode(encoding))[0] for encoding in ("utf-16", "utf-16-le"))


def test_a_model_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\x9b\r\tb\n") == "a\\x1b[2J\\x9b\\x0d\tb\n"


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r"), ("utf-16", "\r\n")]
)
def test_a_file_goes_before_the_prompt_however_it_was_saved(generate, tmp_path, encoding, newline):
    (tmp_path / "notes").write_text("Cafe\u0301\nnotes\n", encoding, newline=newline)
    assert generate("Why?", "--file", tmp_path / "notes")[:2] == generate("Café\nnotes\n\nWhy?")[:2]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("Café".encode("cp1252"), "not UTF-8 text; name its encoding with --encoding"),
        ("Tea".encode("utf-16-le"), "NUL bytes"),
        (b"\n", "is empty"),
        (b"x" * 2000, "context is 1,200"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used(generate, tmp_path, contents, message):
    if contents:
        (tmp_path / "notes").write_bytes(contents)
    complaint, answer, _ = generate("Why?", "--file", tmp_path / "notes")
    assert message in complaint
    assert answer == ""


@pytest.mark.parametrize(
    ("args", "environment", "message"),
    [
        (["generate", "Hi", "--model", "./missing"], {}, "there is no folder ./missing"),
        (["generate", " "], {}, "the prompt is empty"),
        (["info"], {"OCTAVO_TARGET": "z80"}, "OCTAVO_TARGET is 'z80'"),
        (["bench", "--only", "nothing"], {}, "no row contains"),
    ],
)
def test_a_failure_is_one_line(args, environment, message):
    finished = python("-m", "octavo", *args, **environment)
    [line] = finished.stderr.splitlines()
    assert (finished.returncode, finished.stdout) == (1, "")
    assert line.startswith(f"octavo: {message}")


def test_info(command, use_threads):
    use_threads(3)
    status, facts, _ = command("info")
    assert status == 0
    assert re.search(r"Machine: .* 3 threads\nTargets: .*generic", facts)


def test_bench_shows_a_share_for_each_row(command, monkeypatch):
    monkeypatch.setattr(timing, "ROTATED_BYTES", 1 << 20)
    monkeypatch.setattr(
        bench, "_cases", lambda: [bench.AttentionCase(bench.F16, (9, 70)), bench.MlpCase(bench.F16, 2, 64, 96)]
    )
    status, table, _ = command("bench")
    assert status == 0
    assert re.findall(r"f16 (\w+) .*\d+% of (?:memory|arithmetic)", table) == ["decode", "MLP"]


def test_a_document_is_read_once_and_asked_about_later(generate, tmp_path):
    notes, state = tmp_path / "notes", tmp_path / "state"
    notes.write_text("Some notes. " * 20)
    expected = generate("Why?", "--file", notes)[:2]
    *result, remarks = generate("--file", notes, "--state", state)
    assert result == [0, ""] and "Cut short" not in remarks
    for arguments in ["--file", notes], []:
        *result, remarks = generate("Why?", "--state", state, *arguments)
        assert tuple(result) == expected
        assert re.search(r"Loaded 246 tokens(.|\n)*Prompt: 18 tokens", remarks)

    notes.write_text("Other notes.")
    *result, remarks = generate("Why?", "--file", notes, "--state", state)
    assert tuple(result) == generate("Why?", "--file", notes)[:2]
    assert "replaced" in remarks


def test_a_state_file_that_cannot_be_used_is_left_alone(generate, tmp_path):
    (notes := tmp_path / "notes").write_text("Some notes.")
    assert (
        generate("Why?", "--file", notes, "--state", tmp_path / "state", "--kv", "int8,int4", "--sparse", 0.5)[0] == 0
    )
    for state, message in (
        (notes, "not a saved sequence"),
        (tmp_path / "state", "key_dtype"),
        (tmp_path / "no/state", "cannot write"),
    ):
        assert message in generate("Why?", "--file", notes, "--state", state)[0]
    assert "give --file" in generate("Why?", "--state", tmp_path / "missing")[0]
    assert notes.read_text() == "Some notes."


def test_several_files_and_other_encodings(generate, tmp_path):
    (first := tmp_path / "a").write_text("Café\n", "cp1252")
    (second := tmp_path / "b").write_text("Crème\n", "cp1252")
    files = "--file", first, "--file", second
    assert generate("Why?", *files, "--encoding", "cp1252")[:2] == generate("Café\n\nCrème\n\nWhy?")[:2]
    assert all("not an encoding of text" in generate("Why?", *files, "--encoding", name)[0] for name in ("x", "hex"))


def test_piped_text_is_the_document_unless_there_is_another(generate, tmp_path, monkeypatch):
    def piped(contents, *args):
        monkeypatch.setattr(sys, "stdin", contents and io.TextIOWrapper(io.BytesIO(contents)))
        return generate(*args)[:2]

    (notes := tmp_path / "notes").write_text("Notes")
    alone, after_pipe, after_notes = (generate(text + "Why?")[:2] for text in ("", "Room 4\n\n", "Notes\n\n"))
    assert len({alone, after_pipe, after_notes}) == 3
    assert piped(b"Room 4\r\n", "Why?") == piped(b"Room 4", "Why?", "--file", "-") == after_pipe
    assert piped(b"Room 4", "Why?", "--file", notes, "--state", tmp_path / "state") == after_notes
    assert piped(b"Room 4", "Why?", "--state", tmp_path / "state") == after_notes
    assert piped(b"\n", "Why?") == piped(None, "Why?") == piped(b"Why?") == alone
    assert "standard input is empty" in piped(b"\n", "Why?", "--file", "-")[0]


def test_chat_with_standard_input_closed(command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert "standard input is closed" in command("chat")[0]


def test_a_model_without_a_template_is_said_to_continue_the_text(command, tiny_model, tmp_path):
    (shutil.copytree(tiny_model, tmp_path / "base") / "chat_template.jinja").unlink()
    assert "has no chat template" in command("generate", "Hi", "--model", tmp_path / "base", "--max-tokens", 1)[2]


def test_capacity(generate):
    assert "the cache's capacity is 64" in generate("x" * 99, "--capacity", 64)[0]
