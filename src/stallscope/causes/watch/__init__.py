"""A watch's causes. Each segment is entered in a ledger, and the verdict is read from that."""
