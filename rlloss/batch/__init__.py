"""How a batch is read: its rows and masks, its episodes and their order, and what follows each row."""
