"""How the model is made fast. Each operation is tested against its plain formula."""
