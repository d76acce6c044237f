def search(*a):
    pass
