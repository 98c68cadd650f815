"""The farm at a glance: one picture, which the page and `jetfarm status --watch` both draw."""
