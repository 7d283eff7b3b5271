"""The page that ``mscan search --html`` writes."""

from pathlib import Path

from mscan.tools.pages.images import Thumbnail, encode_image_url
from mscan.tools.pages.rendering import render_page
from mscan.tools.search.gallery import SearchResult, load_query_image


def render_matches(result: SearchResult) -> bytes:
    """Render each query followed by its matches."""
    ranked_lists = []
    for query_path, matches in zip(result.query_paths, result.matches, strict=True):
        thumbnails = [Thumbnail(encode_image_url(load_query_image(query_path)), "query", query_path.name, "query")]
        for rank, match in enumerate(matches, 1):
            url = encode_image_url(result.origin.load_image(match.name))
            thumbnails.append(Thumbnail(url, f"{rank}: {match.distance:.3f}", match.name))
        ranked_lists.append((query_path, thumbnails))
    model_name = Path(result.model_name).name  # A run's name is an absolute path, which a shared page must not reveal.
    return render_page("matches.html", model_name=model_name, ranked_lists=ranked_lists)
