from hack.generate import ROOT, generated_files


def test_generated_files_are_up_to_date():
    files = generated_files()
    assert "config/helm/agent-sandbox-py/templates/deployment.yaml" in files
    stale = [name for name, text in files.items() if (ROOT / name).read_text() != text]
    assert stale == [], "run `make generate`"
