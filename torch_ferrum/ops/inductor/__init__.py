"""Repairs for the ways in which Inductor miscompiles writes. Importing this installs them, and takes seconds."""

from pathlib import Path

from torch.fx import Graph

from torch_ferrum import inductor_internals as inductor
from torch_ferrum.ops.inductor import copies, views

_DIGEST = inductor.hash_of_files(tuple(sorted(map(str, Path(__file__).parent.glob("*.py"))))).hex()


def protect_writes(graph: Graph) -> None:
    """Prepares a functional aten graph that none of Inductor's passes has simplified yet."""
    views.refuse_misplaced(graph)
    for node in sorted(copies.at_risk(graph) | views.relaid_updates(graph)):
        copies.pin(node)


def join_cache_key() -> None:
    """Keeps Inductor from reusing code that it compiled without these repairs."""
    inductor.add_to_cache_key(__name__, _DIGEST)


def _protect_our_writes(graph: Graph) -> None:
    if views.our_writes(graph):
        protect_writes(graph)


inductor.before_removing_no_ops(_protect_our_writes)
inductor.after_removing_no_ops(copies.PIN, copies.resolve)
inductor.after_removing_no_ops(inductor.WRITE, copies.save_old_values)
inductor.after_restoring_writes(views.store_bases)
inductor.lower_storage_offsets()
inductor.refresh_written_views(views.starts_its_storage)
inductor.keep_order_when_fusing()
inductor.read_before_writes("ferrum")
