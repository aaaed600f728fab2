from pathlib import Path

from triode.actors import session


def test_the_manual_draws_the_same_nursery_tree_as_the_code():
    tree = session.__doc__.split("\n\n")[1]
    assert f"```\n{tree}\n```" in (Path(__file__).parents[2] / "docs/architecture.md").read_text()


def test_every_place_in_the_table_of_features_exists():
    root = Path(__file__).parents[2]
    table = (root / "docs/architecture.md").read_text().split("## Where each feature lives")[1]
    rows = [row.split("|")[2:5] for row in table.split("\n\n")[1].splitlines()[2:]]
    places = [
        root / folder / name
        for row in rows
        for folder, cell in zip(("pipeline", "actors", "ui"), row, strict=True)
        for name in cell.split("`")[1::2]
    ]
    assert places and [place for place in places if not place.exists()] == []


def test_the_top_of_the_package_holds_the_six_actors_and_nothing_else():
    modules = {file.stem for file in Path(session.__file__).parent.glob("[a-z]*.py")}
    others = {"turn_controller", "stream_reader", "tool_pool", "compactor", "transcript_writer"}
    assert modules == {"session", *others}
