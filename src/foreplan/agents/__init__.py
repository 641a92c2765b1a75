"""The built-in agents. They never import each other."""
