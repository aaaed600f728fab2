"""A thread whose commands and edits run in a container image."""

import pytest

from tests.support.images import allow_builds, make_root
from tests.support.model import call
from tests.support.model.calls import patch, run
from tests.support.trees import contents, write_tree
from triode.actors.sandbox.images import context_digest


@pytest.fixture
def root(harness):
    files = {"etc/motd": "hello\n", "etc/old": "", "app/own": "", "root/.ssh/config": "image\n"}
    return make_root(harness.folder / "root", files)


def in_image(image):
    return "-c", f"sandbox.image={image}", "-c", "sandbox.workdir=/app"


def test_commands_and_file_tools_share_a_writable_image(harness, model, root, registry):
    (root / "etc").chmod(0o555)
    image = registry.push("tiny:1", root, "--config.env=FROM=image", removed=["/etc/old"])
    (harness.work / "a.txt").write_text("one\n")
    (harness.work / "motd").symlink_to("/etc/motd")
    harness.env["ON_HOST"] = "yes"
    update = "*** Update File: {}\n@@\n-{}\n+{}".format
    model.script(
        run("echo $PWD $(pwd -P) $(id -u) $FROM $ON_HOST; ls /etc/old /usr/bin/python3 /app/own"),
        run("echo new > /etc/new && chown 5:5 /etc/new && touch ~/.ssh/key && echo b > b.txt"),
        run("touch /app/.git/hooks/pre-commit"),
        patch(update("/etc/new", "new", "patched")),
        patch(update("/app/a.txt", "one", "two")),
        call("edit_file", file_path="motd", old_string="hello", new_string="edited"),
        call("write_file", file_path="/opt/deep/it's", content="written"),
        call("read_file", file_path="/etc/motd"),
        call("read_file", file_path="~/.ssh/config"),
        call("read_file", file_path="/etc/passwd"),
        run("cat /etc/new a.txt /opt/deep/*"),
        "Done.",
    )
    harness.exec(*in_image(image), "Work.")
    facts, wrote, hook, *_, motd, dot_file, missing, shown = model.requests[-1].outputs
    assert "cwd: /app\nshell: sh" in "".join(model.requests[0].texts())
    assert facts.startswith("/app /app 0 image\n") and facts.count("No such file") == 3
    assert wrote == "The command succeeded." and "Read-only" in hook
    assert "edited" in motd and "image" in dot_file and "There is no file" in missing
    assert shown == "patched\ntwo\nwritten"
    assert (harness.work / "b.txt").read_text() == "b\n"
    (stored,) = harness.home.glob("image-roots/*/root")
    assert (stored / "etc/motd").read_text() == "hello\n"
    harness.run("undo")
    assert (harness.work / "a.txt").read_text() == "one\n" and not (harness.work / "b.txt").exists()


def test_making_room_for_an_image_keeps_the_pictures_of_threads(harness, model, root, registry):
    image = registry.push("tiny:1", root)
    (picture := harness.home / "images" / "thread" / "made.png").parent.mkdir(parents=True)
    picture.touch()
    model.script(run("cat /etc/motd"), "Done.")
    harness.exec(*in_image(image), "-c", "sandbox.max_images_mb=0", "Work.")
    assert model.requests[-1].outputs == ["hello\n"] and picture.exists()


def test_a_subagent_sees_what_its_parent_installed(harness, model, root):
    def reply(request):
        if "Look." in request.texts("user")[-1]:
            return request.outputs[-1] if request.outputs else run("cat /installed")
        spawn = call(
            "call_tool", name="spawn_agent", arguments={"task_name": "look", "message": "Look."}
        )
        return [run("echo tool > /installed"), spawn, "Done."][min(len(request.outputs), 2)]

    model.always(reply)
    harness.exec(*in_image(root), "Work.")
    assert ["tool\n"] in [request.outputs for request in model.requests]


@pytest.mark.parametrize("mode, may_write", [("read-only", False), ("danger-full-access", True)])
def test_every_mode_stays_in_the_image(harness, root, mode, may_write):
    before = contents(root / "etc")
    script = "echo changed > /etc/motd; cat /etc/motd; touch .git/x"
    flags = *in_image(root), "-c", f"sandbox_mode={mode}"
    done = harness.run("sandbox", *flags, "sh", "-c", script, code=None)
    assert done.stdout == "changed\n" and contents(root / "etc") == before
    assert (harness.work / ".git/x").exists() == may_write


def test_a_base_image_with_no_registry_is_docker_hubs(harness, root, registry):
    allow_builds(harness.env, harness.folder)
    address = registry.push("team/base:1", root).partition("/")[0]
    mirror = f'[[registry]]\nprefix = "docker.io"\nlocation = "{address}"\ninsecure = true\n'
    dockerfile = "FROM team/base:1 AS base\nFROM base\nENV STAGE=last\n"
    write_tree(harness.folder, {"registries.conf": mirror, "build/Dockerfile": dockerfile})
    harness.env["CONTAINERS_REGISTRIES_CONF"] = str(harness.folder / "registries.conf")
    flags = in_image(harness.folder / "build")
    assert harness.run("sandbox", *flags, "sh", "-c", "echo $STAGE").stdout == "last\n"


def test_an_image_that_cannot_be_used_is_refused_before_any_request(harness, model, root):
    def refusal(image, *flags):
        return harness.exec(*in_image(image), *flags, "Work.", code=1).stderr

    assert "needs Linux with bubblewrap" in refusal(root, "-c", "sandbox.backend=landlock")
    assert "no such file or folder" in refusal("./absent")
    assert "it has no /bin/sh" in refusal(root / "etc")
    assert not model.requests


@pytest.mark.parametrize(
    "step, counted",
    [
        ("COPY --chmod=755 src \\\n *.txt /app/", {"src/a", "b.txt"}),
        ("copy --from=other src /app", set()),
        ("COPY . /app", {"src/a", "b.txt", "other"}),
        ("COPY $NAME /app", {"src/a", "b.txt", "other"}),
    ],
)
def test_a_dockerfile_is_built_again_only_for_what_it_copies(tmp_path, step, counted):
    names = ["src/a", "b.txt", "other", "out/batch.json", ".git/index"]
    write_tree(tmp_path, dict.fromkeys(names, "") | {"Dockerfile": f"FROM scratch\n{step}\n"})
    for name in names:
        before = context_digest(tmp_path / "Dockerfile")
        (tmp_path / name).write_text("changed")
        assert (context_digest(tmp_path / "Dockerfile") != before) == (name in counted), name
