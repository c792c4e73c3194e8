"""What later papers changed or added. Each is an option on the blocks of `model`, or is built from them."""
