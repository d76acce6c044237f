def search(*a): pass
