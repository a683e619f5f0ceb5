"""The normal form of sums of products, and choosing the order in which to compute one.

`structure` reads one value as algebra, `forms` joins those readings into the normal form, `orders`
estimates the cost of each way to compute the form, and `regrouping` builds the cheapest.
"""
