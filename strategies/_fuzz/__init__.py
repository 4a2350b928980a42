"""Properties, and the campaigns and workers that search them."""
