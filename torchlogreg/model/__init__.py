"""Model families, heads, losses, penalties, and the objective that combines them."""
