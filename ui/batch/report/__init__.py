"""The results of batches, for people and for other programs.

runs        one run's stored files, made ready to show
page        the HTML page, with `page.html`, `page.css` and `page.js`
summaries   the summary as text, JSON, Markdown and JUnit XML
"""
