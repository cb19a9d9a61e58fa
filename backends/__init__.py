"""One name, one backend. Folders that start with `_` hold what several of them share."""
