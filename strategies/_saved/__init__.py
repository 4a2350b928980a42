"""The file format of saved cases."""
