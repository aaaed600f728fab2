"""Makes docs/app.png: the real app, daemon and sandbox, with scripted replies."""

import tempfile
from contextlib import closing, contextmanager
from io import BytesIO
from pathlib import Path

from PIL import Image

from tests.e2e.terminal.picture import PYTEST, TESTS
from tests.support.browser import AppUser, chromium
from tests.support.harness import Harness
from tests.support.model import ScriptedModel, delay, http_error, say, stall, usage
from tests.support.model.calls import escalated, run
from tests.support.terminal_user import SOURCE, fix

ANSWER = """`total` sliced off the **first price**. It now sums them all, and both tests pass.

The slice came with the header row of the old CSV import, which `load_cart` now skips by itself."""
OTHERS = {
    "Explain how discounts are applied": say("Per line, before tax."),
    "Translate the checkout page": http_error(400, "The request was refused."),
    "Add pagination to the orders API": stall(),
    "Upgrade the payment client": escalated("pip install --upgrade payments"),
    "Speed up the product search": stall(),
}


@contextmanager
def shop(**context):
    """A user in a small project, with nothing done yet."""
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        ScriptedModel() as model,
        chromium() as browser,
    ):
        harness = Harness(Path(folder), model)
        harness.work = harness.work.rename(harness.user_home / "shop")
        files = {"cart.py": SOURCE, "test_cart.py": TESTS, ".gitignore": "__pycache__\n"}
        for name, text in files.items():
            (harness.work / name).write_text(text)
        harness.git("checkout", "-qb", "main")
        harness.git("add", ".")
        harness.git("commit", "-qm", "Start")
        harness.configure("models.scripted.price = { input = 2, output = 10, cached = 0.2 }")
        with closing(AppUser(harness, browser, **context)) as user:
            user.open("--trust")
            yield user


def work(user):
    model = user.harness.model
    for number, (prompt, reply) in enumerate(OTHERS.items(), len(model.requests) + 1):
        model.script(reply)
        user.send(prompt)
        model.wait_for_requests(number)
        user.see(prompt, "#sidebar")
        user.new_thread()
    looks = [run("cat cart.py"), run("grep -rn total .")]
    for number, parts in enumerate([looks, [fix()], [run(PYTEST)], [say(ANSWER)]]):
        model.script([delay(0.5), *parts, usage(1900 + 300 * number, 90, 1792 * bool(number))])
    user.turn("The cart total is too low. Find out why and fix it.")


def main(target):
    with shop(device_scale_factor=1.5) as user:
        work(user)
        user.page.mouse.move(0, 0)
        Image.open(BytesIO(user.page.screenshot())).quantize(256).save(target, optimize=True)


if __name__ == "__main__":
    main(Path(__file__).parents[3] / "docs" / "app.png")
