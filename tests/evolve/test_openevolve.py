"""An OpenEvolve folder's config is found under any name, or the user is asked for it."""

import pytest

from meshwright.base.errors import InputError
from meshwright.engines.evolve.tasks import load_task


def config(message):
    return f"# A config\r\nprompt:\r\n  system_message: {message}\r\nevaluator:\r\n  timeout: 7\r\n"


def folder_with(tmp_path, files):
    task = {"init_program.py": "x = 1", "evaluator.py": "", "dataset.yaml": "prompt: a column"}
    for name, text in (task | files).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    "name", ["config.yaml", "config.yml", "config_phase_1.yaml", "mine.yaml", "configs/moe.yaml"]
)
def test_the_only_config_is_read(tmp_path, name):
    task = load_task(folder_with(tmp_path, {name: config("Pack.")}))
    assert (task.description, task.timeout_s, task.config) == ("Pack.", 7, name)


def test_among_several_the_user_names_one(tmp_path):
    folder_with(tmp_path, {"config_1.yaml": config("One."), "configs/2.yaml": config("Two.")})
    with pytest.raises(InputError, match=r"configs: config_1.yaml, configs/2.yaml\n.*Name one"):
        load_task(tmp_path)
    assert load_task("config_1.yaml", tmp_path).description == "One."
    assert load_task("configs/2.yaml", tmp_path).description == "Two."

    (tmp_path / "task.yaml").write_text("description: Mine.")
    for name, timeout_s in ((".", 300), ("task.yaml", 300), ("config_1.yaml", 7)):
        task = load_task(name, tmp_path)
        assert (task.description, task.timeout_s) == ("Mine.", timeout_s)
    (tmp_path / "config.yaml").write_text(config("Usual."))
    assert load_task(tmp_path).config == "config.yaml"


@pytest.mark.parametrize(
    "files",
    [
        {"config.yaml": "llm: {system_message: Sort.}"},
        {"config.yaml": "llm: {system_message: No.}\nprompt: {system_message: Sort.}"},
        {"config.yaml": "prompt: {template_dir: t}", "t/system_message.txt": "Sort."},
        {"config.yaml": "prompt: {template_dir: t, system_message: a}", "t/a.txt": "Sort.\n"},
    ],
)
def test_where_the_system_message_may_stand(tmp_path, files):
    assert load_task(folder_with(tmp_path, files)).description == "Sort."
