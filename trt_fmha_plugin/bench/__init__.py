"""Private. Times the plugin beside other attention libraries. Only measuring needs torch."""
