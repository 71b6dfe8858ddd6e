"""What happened: edits, the causes and effects of revisions, and the bounded record of both."""
