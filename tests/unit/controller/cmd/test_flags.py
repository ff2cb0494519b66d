import pytest

from api import SetupError
from controller.cmd.flags import FLAGS
from controller.cmd.main import main, read_options, settings_from
from controller.process.flags import duration
from controller.settings import Settings


def options(*arguments):
    return read_options(FLAGS.parse(arguments).given)


def test_go_style_syntax():
    read = options(
        "-extensions",
        "--leader-elect=f",
        "-kube-api-qps",
        "-1.000000",
        "--cluster-domain=a",
        "--cluster-domain",
        "b",
    )
    assert (read["extensions"], read["leader-elect"]) == (True, False)
    assert (read["kube-api-qps"], read["cluster-domain"]) == (-1, "b")


@pytest.mark.parametrize(
    ("text", "seconds"), [("0", 0), ("250ms", 0.25), ("1h30m", 5400), ("-1.5s", -1.5), ("1m0s", 60)]
)
def test_durations(text, seconds):
    assert duration(text) == seconds


def test_the_flags_and_the_library_have_the_same_defaults():
    from_flags, default = settings_from(options("--extensions")), Settings()
    assert vars(from_flags) == vars(default) | {
        "tracer": from_flags.tracer,
        "metadata_domains": from_flags.metadata_domains,
    }


def test_the_configmap_sets_what_the_command_line_does_not(tmp_path):
    for name in ("sandbox-concurrent-workers", "sandbox-claim-concurrent-workers"):
        (tmp_path / name).write_text("7\r\n")
    settings = settings_from(options(f"--config-dir={tmp_path}", "--sandbox-concurrent-workers=3"))
    assert (settings.sandbox_workers, settings.claim_workers) == (3, 7)


@pytest.mark.parametrize(
    ("argument", "code", "text"),
    [
        ("--extension", 2, "unknown flag --extension; did you mean --extensions"),
        ("--extensions=yes", 2, "expected true or false"),
        ("false", 2, "write a boolean as --flag=false"),
        ("--kubeconfig", 2, "needs a value"),
        ("--sandbox-warm-pool-replenish-delay=5", 2, "expected a duration"),
        ("--sandbox-blocked-cidrs=10.0.0.1/8", 2, "host bits"),
        ("--sandbox-concurrent-workers=0", 1, "from 1 to 10000"),
        ("--sandbox-warm-pool-max-refill-rate=NaN", 1, "finite"),
        ("--sandbox-warm-pool-readiness-grace-period=0", 1, "above 0"),
        ("--namespace=a,b", 1, "one namespace"),
    ],
)
def test_a_bad_flag_is_one_line(capsys, argument, code, text):
    assert main([argument]) == code
    [line] = capsys.readouterr().err.splitlines()
    assert text in line


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.startswith("agent-sandbox-controller, version v")


def test_an_unreadable_domain_list_stops_the_start(tmp_path):
    (tmp_path / "allowed-label-domains").mkdir()
    with pytest.raises(SetupError, match="allowed-label-domains: Is a directory"):
        settings_from(options("--extensions", f"--config-dir={tmp_path}"))
