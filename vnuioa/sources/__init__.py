"""Who knows the guests. Nothing else knows how their managers keep them."""
