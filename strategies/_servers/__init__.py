"""Cases of a live server, and what sends them to it over HTTP."""
