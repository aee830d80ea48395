"""Examples are chosen, held out and packed into the rows that training reads."""
