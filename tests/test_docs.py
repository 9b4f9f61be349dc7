"""Run each page's `sh` and `python` blocks, in order, on the demo's town.

A block that names a file after its language is saved as that file. `console` blocks need Docker,
other machines or outside data, so only their options are checked.
"""

import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import matplotlib
import osmium
import pytest

import routecast
from routecast.workflows.simulate import get_demo_map_path
from tests.support.service_process import run_service

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
RUNNABLE_PAGES = [page for page in PAGES if re.search("```(sh|python)", page.read_text())]
CODE_BLOCK = re.compile(r"(?ms)^```(\w+) ?(\S*)\n(.*?)^```")
matplotlib.use("agg")


@pytest.fixture(scope="module")
def example_directory(town, town_store, tmp_path_factory):
    """The map, the trips and the store that the examples refer to."""
    directory = tmp_path_factory.mktemp("examples")
    shutil.copy(get_demo_map_path(), directory / "city.osm")
    with osmium.SimpleWriter(directory / "city.osm.pbf") as writer:
        osmium.apply(get_demo_map_path(), writer)
    routecast.simulate(town, 100).save(directory / "trips.csv")
    shutil.copytree(town_store.directory, directory / "models")
    return directory


def split_commands(block):
    return re.split(r"\n(?=routecast|curl)", block.replace("\\\n", "").strip())


def send_curl_request(command_line, port):
    arguments = shlex.split(command_line.replace(":8000", f":{port}"))
    return subprocess.run([*arguments, "--fail"], capture_output=True, check=True).stdout


@pytest.mark.parametrize("page", RUNNABLE_PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, example_directory, tmp_path, run):
    shutil.copytree(example_directory, tmp_path, dirs_exist_ok=True)
    namespace = {}
    service = None
    with ExitStack() as stack:
        for language, file_name, block in CODE_BLOCK.findall(page.read_text()):
            if file_name:
                (tmp_path / file_name).write_text(block)
            elif language == "python":
                exec(block, namespace)
            elif language == "sh":
                for command_line in split_commands(block):
                    if not command_line.startswith(("curl", "routecast serve")):
                        assert run(command_line.removeprefix("routecast"))
                        continue
                    if service is None:
                        store = routecast.Store.at(tmp_path / "models")
                        service = stack.enter_context(run_service(store, tmp_path))
                    if command_line.startswith("curl"):
                        assert send_curl_request(command_line, service.port)


def test_the_documented_options_exist(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    command_pattern = re.compile(r"routecast (\w+(?: (?:list|show|rollback|remove))?) (-[^`\n]*)")
    usages = {usage for page in PAGES for usage in command_pattern.findall(page.read_text())}
    assert len(usages) > 10
    for command, arguments in usages:
        help_text = run(f"{command} --help")
        assert "Example: routecast" in help_text
        flags = re.findall(r"--[\w-]+", arguments)
        assert [flag for flag in flags if flag not in help_text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
