import ast
from collections import Counter
from pathlib import Path

import grimp

import firstword


def test_the_engines_core_has_no_thread_lock_or_clock():
    graph = grimp.build_graph("firstword", include_external_packages=True, cache_dir=None)
    used = graph.find_upstream_modules("firstword.serving.engine.core")
    assert "firstword.serving.scheduling.planner" in used and "math" in used
    assert not used & {"asyncio", "concurrent", "datetime", "queue", "threading", "time"}


def test_no_two_classes_have_one_name():
    sources = (path.read_text() for path in Path(firstword.__file__).parent.rglob("*.py"))
    nodes = (node for source in sources for node in ast.parse(source).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
