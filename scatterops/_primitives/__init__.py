"""The operations that every public function is made of, over buffers, and their derivatives."""
