"""What every live integration shares. Nothing here knows any one engine."""
