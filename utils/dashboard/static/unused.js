// Served in place of the scripts for formulas and graphs, which this dashboard never shows.
