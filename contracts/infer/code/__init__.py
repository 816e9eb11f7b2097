"""What the source of a function says of its sizes. It proposes, and the record confirms."""
