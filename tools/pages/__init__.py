"""Self-contained HTML pages for reports and search results, and the report's figures as files."""
