"""The commands that train nothing, a file each."""
