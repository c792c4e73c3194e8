"""To and from other libraries' formats: maps between parameter trees, one file for each."""
