"""These checks pin what a recipe names, and refuse or warn of what would go wrong."""
