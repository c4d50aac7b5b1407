from ultrastyle.cli.help_pages import HELP_DIRECTORY, render_help_pages


def test_the_help_pages_match_the_schemas():
    pages = {path.name: path.read_text(encoding="utf-8") for path in HELP_DIRECTORY.iterdir()}
    assert pages == render_help_pages(), "Run `make docs`."
