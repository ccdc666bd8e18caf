"""IFEval (Zhou et al., arXiv 2311.07911): does a response follow the instructions in its prompt?"""
