"""From files to texts and pairs of texts. `text` reads files of lines, and `tables` reads one file of pairs."""
