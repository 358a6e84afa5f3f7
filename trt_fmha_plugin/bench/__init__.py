"""Times the plugin beside other attention libraries. Only the measuring modules need torch."""
