import random
import time

from msgspec.structs import replace

from triode.actors.sandbox import regions
from triode.actors.system.trees import remove_tree
from triode.pipeline.policy.permissions import Permissions


def test_remembered_regions_are_those_that_a_new_look_finds(tmp_path):
    paths = [tmp_path / name for name in ("a", "b/c", "b/d/e")]
    permissions = Permissions(
        mode="read-only",
        workspace=tmp_path,
        user_home=tmp_path,
        temp=tmp_path / "t",
        hidden=(*paths,),
    )
    chance = random.Random(1)
    for step in range(16):
        path = chance.choice(paths)
        if chance.random() < 0.3:
            remove_tree(tmp_path / "b")
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "new").touch()
            (tmp_path / "new").replace(path)
        time.sleep(0.06 * (step % 2))  # Only a folder that has settled is remembered.
        unseen = replace(permissions, git_configs=(str(step),))
        assert regions.regions_of(permissions) == regions.regions_of(unseen)
