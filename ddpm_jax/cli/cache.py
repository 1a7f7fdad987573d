"""`ddpm-jax cache`."""

from collections.abc import Sequence
from dataclasses import dataclass

from ddpm_jax.cli.parsing import parse_arguments
from ddpm_jax.runtime import cache


@dataclass(frozen=True, kw_only=True)
class Options:
    """Shows the cache's size. DDPM_JAX_CACHE sets its directory, and DDPM_JAX_CACHE_GB its
    limit."""

    clear: bool = False
    """Delete all entries first. They are recomputed or downloaded when needed."""


def main(arguments: Sequence[str]) -> None:
    """Show the cache's size, or clear it."""
    options: Options = parse_arguments("cache", Options, arguments)
    if options.clear:
        cache.evict_entries(0)
    print(f"{cache.get_cache_directory()}, at most {cache.get_size_limit() / 1e9:g} GB")
    for name, kinds in (*((kind, [kind]) for kind in cache.KINDS), ("total", cache.KINDS)):
        entries = cache.list_entries(*kinds)
        megabytes = sum(entry.size for entry in entries) / 1e6
        print(f"  {name:<12}{megabytes:>10,.1f} MB in {len(entries):,} files")
