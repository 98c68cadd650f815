"""The ways into the farm: the SDK and bulk runs over files."""
