"""HTML that needs no script, style sheet or other file, and takes the colour of the text around it."""
