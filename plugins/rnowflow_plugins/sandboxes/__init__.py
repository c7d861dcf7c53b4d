"""The built-in sandbox backends, `docker`, `bubblewrap` and `none`, and the code that they share."""
