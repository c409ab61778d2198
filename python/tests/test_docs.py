"""Compiles and runs each Python block of the manual, on the CPU and in an empty folder.

A comment on the line above a block changes how it is run:

    <!-- not run: REASON -->   The block is only compiled.
    <!-- torchrun: 2 -->       The block runs on that many ranks.
"""

import os
import re
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest
from models import downloaded

import memlane

BLOCK = re.compile(
    r"(?:^ *<!-- (?P<mark>not run|torchrun): (?P<value>[^\n]+) -->\n+)?"
    r"^ *```python\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
HUB_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
SECONDS = 280  # less than pytest's own limit, which would end the whole run


class Block(NamedTuple):
    page: str
    line: int
    code: str
    why_not_run: str | None
    ranks: str | None

    def __str__(self):
        return f"{self.page}:{self.line}"

    def hub_models(self):
        return [name for name in HUB_MODELS if name in self.code]


def blocks_of(page, text):
    for found in BLOCK.finditer(text):
        line = text.count("\n", 0, found.start("code"))
        marks = {found["mark"]: found["value"]}
        code = textwrap.dedent(found["code"])
        yield Block(page, line, code, marks.get("not run"), marks.get("torchrun"))


def manual():
    """`cargo xtask test-python` runs a copy of the tests, which lies deeper in the checkout."""
    for root in Path(__file__).resolve().parents:
        if (root / "docs/pytorch.md").exists():
            pages = [root / "README.md", root / "CONTRIBUTING.md", *root.glob("docs/**/*.md")]
            texts = {str(page.relative_to(root)): page.read_text("utf-8") for page in pages}
            return [block for page in sorted(texts) for block in blocks_of(page, texts[page])]
    pytest.skip("the manual isn't here, as in a bundle", allow_module_level=True)


def to_run(block):
    if block.why_not_run:
        return pytest.param(block, marks=pytest.mark.skip(reason=block.why_not_run))
    is_quick = block.page == "README.md" and not block.hub_models()
    return pytest.param(block, marks=[] if is_quick else pytest.mark.slow)


BLOCKS = manual()


def test_blocks_are_found_with_their_marks():
    text = (
        "```python\na\n```\n<!-- not run: no GPU -->\n```python\nb\n```\n```sh\nc\n```\n"
        "1. In a list:\n   <!-- torchrun: 2 -->\n   ```python\n   d\n   ```\n"
    )
    assert list(blocks_of("page", text)) == [
        ("page", 1, "a\n", None, None),
        ("page", 5, "b\n", "no GPU", None),
        ("page", 13, "d\n", None, "2"),
    ]
    assert any(block.page == "README.md" for block in BLOCKS)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_a_block_compiles(block):
    compile("\n" * block.line + block.code, block.page, "exec")


@pytest.mark.parametrize("block", [to_run(block) for block in BLOCKS], ids=str)
def test_a_block_runs(block, tmp_path):
    for name in block.hub_models():
        downloaded(name)
    script, folder = tmp_path / "block.py", tmp_path / "empty"
    # With the padding, a traceback gives the page's own line numbers.
    script.write_text("\n" * block.line + block.code, "utf-8")
    folder.mkdir()
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={block.ranks}"] if block.ranks else []
    paths = [str(Path(memlane.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    settings = {
        "CUDA_VISIBLE_DEVICES": "",
        "MEMLANE_BACKEND": "host",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    with subprocess.Popen(
        [sys.executable, *launcher, script],
        cwd=folder,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=SECONDS)
        finally:
            # Also ends the processes that the block started. torchrun passes the signal on.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
    assert process.returncode == 0, output[-4000:]
