"""`layoutalg run`."""

import io
import json
import sys
import threading

import pytest

from checked_script import KERNEL
from command_line import run
from layoutalg.cli import run as command

pytestmark = pytest.mark.compiler
LEAVES_A_STORE = "doubled(True, waits=False)"


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text(KERNEL + text, "utf-8")
        return tmp_path / "script.py"

    return write


def test_a_script_gets_its_arguments_and_a_hazard_sets_the_status(script):
    path = script(
        "import sys\nif __name__ == '__main__': print(doubled('--commit' in sys.argv), sys.argv[1:])"
    )
    before = list(sys.argv), list(sys.path)
    good = run("run", "--accesses", "--kernels", path, "--commit", "--help")
    assert good.stdout == "2048 ['--commit', '--help']\n"
    assert "shared store" in good.stderr
    assert "registers" in good.stderr
    assert good.stderr.endswith("1 kernel ran, with 0 hazards\n")
    bad = run("run", path, status=1).stderr
    assert all(text in bad for text in ("error[missing-proxy-fence]", f"{path}:13", f"{path}:10"))
    run("run", "--ignore", "missing-proxy-fence", path)
    assert (sys.argv, sys.path) == before


def test_json_is_alone_on_standard_output_and_a_script_cannot_hide_a_hazard(script):
    data = json.loads(
        run(
            "run", "--json", "--accesses", script("print(doubled(False))\nexit(0)"), status=1
        ).stdout
    )
    assert (data["ok"], data["launches"], data["problems"][0]["code"]) == (
        False,
        1,
        "missing-proxy-fence",
    )
    assert {row["space"] for row in data["accesses"]} == {"global", "shared"}


@pytest.mark.parametrize(
    ("text", "status", "said"),
    [
        ("", 1, "nothing was checked"),
        ("raise SystemExit(7)", 7, ""),
        ("raise SystemExit('no data')", 1, "no data"),
        ("open('/no/such/file')", 1, "line 18, in <module>"),
        ("def", 1, "SyntaxError"),
        ("doubled(False)\nassert False", 1, "missing-proxy-fence"),
    ],
)
def test_a_script_ends_as_under_python(script, text, status, said):
    printed = run("run", script(text), status=status).stderr
    assert said in printed
    assert "runpy" not in printed


def test_a_warning_does_not_fail_a_run_and_the_limit_on_steps_does(script):
    path = script("plgpu.kernel(lambda out_ref: None, out_type=jnp.ones(128))()\ndoubled(True)")
    assert run("run", path).stderr.endswith("2 kernels ran, with 0 hazards and 1 warning\n")
    assert "step-limit" in run("run", "--max-steps", "5", path, status=1).stderr
    assert "may exit before" in run("run", "--strict", script(LEAVES_A_STORE), status=1).stderr
    run("run", script(LEAVES_A_STORE))


def test_mistakes_in_the_command_are_refused(script):
    assert "does not exist" in run("run", "missing.py", status=2).stderr
    assert "race" in run("run", "--ignore", "rase", script(""), status=2).stderr


def test_a_terminal_gets_a_bar_for_a_long_kernel_only(monkeypatch):
    drawn = threading.Event()

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if "/3" in text:
                drawn.set()
            return super().write(text)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    with command._progress_bar() as progress:
        monkeypatch.setattr(command, "_QUIET_SECONDS", 1000)
        progress(0, 1)
        progress(1, 1)
        assert not sys.stderr.getvalue()
        monkeypatch.setattr(command, "_QUIET_SECONDS", 0)
        progress(0, 3)
        assert drawn.wait(30)
