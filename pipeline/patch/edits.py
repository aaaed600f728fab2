"""The three ways in which a model asks to change files. Each becomes a patch's operations."""

from typing import Annotated

from msgspec import Meta, Struct

from triode.pipeline.patch.parser import Add, Overwrite, Patch, PatchError, Substitution, Update


class ApplyPatch(Struct, frozen=True):
    input: str


class EditFile(Struct, frozen=True):
    file_path: Annotated[str, Meta(min_length=1)]
    old_string: str
    new_string: str
    replace_all: bool = False


class WriteFile(Struct, frozen=True):
    file_path: Annotated[str, Meta(min_length=1)]
    content: str


def operations_of(edit: EditFile | WriteFile, exists: bool) -> Patch:
    """`exists` says whether the file does."""
    path = edit.file_path
    # Hooks read the edit as a patch, in which a line break would end the name.
    if path.endswith("/") or path.splitlines() != [path]:
        raise PatchError(f"{path!r} is not the path of a file.")
    if isinstance(edit, WriteFile):
        # `Add` alone would end the file with a line break, which the content may lack.
        update = Update(path, [Overwrite([b"+" + edit.content.encode()])])
        return (update,) if exists else (Add(path, []), update)
    if not edit.old_string:
        raise PatchError("old_string is empty. Use write_file to write a whole file.")
    texts = [b"-" + edit.old_string.encode(), b"+" + edit.new_string.encode()]
    return (Update(path, [Substitution(texts, every=edit.replace_all)]),)


def as_patch_text(edit: EditFile | WriteFile) -> str:
    """The edit as it is shown to hooks that read patches."""
    if isinstance(edit, WriteFile):
        body = [f"*** Add File: {edit.file_path}", *_marked("+", edit.content)]
    else:
        body = [f"*** Update File: {edit.file_path}", "@@"]
        body += [*_marked("-", edit.old_string), *_marked("+", edit.new_string)]
    return "\n".join(["*** Begin Patch", *body, "*** End Patch"])


def _marked(mark: str, text: str) -> list[str]:
    return [mark + line for line in text.removesuffix("\n").split("\n")] if text else []
