from dataplane.sandboxd.main import main


def test_a_token_given_in_place_of_its_digest_is_not_printed(capsys):
    assert main(["--auth-token-sha256=hunter2"]) == 2
    printed = capsys.readouterr()
    assert "64 hexadecimal digits" in printed.err
    assert "hunter2" not in printed.out + printed.err
