"""Tables in and out: files of each format, and frames in memory. Nothing here knows of jobs."""
