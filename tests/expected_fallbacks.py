def reasons_for(target, precision):
    class Any(set):
        pass

    return {""}
