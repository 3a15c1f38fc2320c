"""The table and the methods paragraph of a paper, as Word, Markdown and LaTeX files."""
